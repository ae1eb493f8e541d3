"""Programs that show the package in use. Run them from the checkout."""
