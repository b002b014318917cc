"""Shows a record while its run goes on: in the terminal, in TensorBoard and as files."""
