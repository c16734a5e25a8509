"""What is measured: permutes and speed, scaling, and latency."""
