"""What a person sees: figures, reports and tables."""
