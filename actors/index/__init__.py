"""The index of statuses, which keeps listings and usage quick however many tasks are stored.

Each write of a status takes the next position on the bus and frees its old one. So the statuses
are a feed of changes, whichever release wrote them, and the index is a digest of that feed up to
some position. A reader takes the index, and then reads the *tail*: the statuses after it. So an
index that is behind or absent makes an answer slow, never incomplete, and no task waits for it.

Routers extend it in the background. A *leaf* has a row for each of the next few hundred statuses.
Every eight nodes of a level get a parent, and the *root* lists the nodes that have none. Each node
has the hashed *keys* that a filter can find under it, and the *lines* of usage that its rows add.
A row that replaces an earlier one of its task also takes that one's lines away. Lines are never
removed, so usage outlasts the tasks. No page holds an id, session or tenant but as a hash. Each
tenant's name is a blob of its own, which can be erased. Three more pages list the positions of the
running, the waiting and the sleeping tasks. They may be ahead of the root, since the tail has the
difference.

All of it is stored as statuses with a label of their own, which routers may already write and
clients read. The first writer of a leaf's rows wins, the other pages follow from those rows, and
the root is written last. So replicas need no lock, and after a crash the next one carries on.
"""
