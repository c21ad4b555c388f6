"""Reading slides, finding their tissue, and placing tiles on it."""
