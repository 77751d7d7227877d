from callboard import ToolError

ORDERS = {17: "shipped, arrives on Friday", 18: "being packed, ships tomorrow"}


def find_order(number: int) -> str:
    """Look up an order's status."""
    if number not in ORDERS:
        raise ToolError(f"There is no order {number}.")
    return ORDERS[number]
