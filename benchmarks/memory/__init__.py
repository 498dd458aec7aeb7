"""What `plan` foresees, beside the memory that runs take."""
