"""What is given: from settings to container and ancestor values. No I/O."""
