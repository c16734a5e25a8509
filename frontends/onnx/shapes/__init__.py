"""What is known of each value before the model runs: its type, and a short list of sizes."""
