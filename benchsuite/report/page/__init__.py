"""A report as one HTML page. Python makes its text and numbers, and the scripts only draw them."""
