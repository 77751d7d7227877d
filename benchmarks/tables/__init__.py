"""What is measured. Each table is a function that plans its rows."""
