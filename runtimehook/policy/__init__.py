"""What is asked: from the config and annotations to settings. No I/O."""
