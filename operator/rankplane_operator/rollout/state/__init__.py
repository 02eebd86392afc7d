"""What a decision is given, what it remembers, and what it gives back."""
