"""Wire messages to engine calls and back. No decisions."""
