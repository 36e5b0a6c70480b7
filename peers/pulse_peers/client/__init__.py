"""What makes `train` a program to leave running: its display, pauses, remembered options and service."""
