"""`TaskService`: every rule about tasks, and about who may do what with them."""
