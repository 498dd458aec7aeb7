"""Pick the best of N responses, and measure what that gains."""
