"""What is known of each number format: its codes, its scales, and its packed layout."""
