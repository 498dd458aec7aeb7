"""What a refusal adds to its error: the fields that were found, or the question that only the user can answer."""
