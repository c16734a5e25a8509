"""What we are measured against, each set up to its best advantage."""
