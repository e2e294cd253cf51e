"""Private. A report as one HTML page. Its words and figures are made here, and its scripts only draw them."""
