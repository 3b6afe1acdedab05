"""What each package's `compare` shares."""
