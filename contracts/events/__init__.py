"""What journals record. Tags are stored names: never change or reuse one."""
