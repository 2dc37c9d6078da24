"""Full-size cases: accuracy and acceptance with speculation, against the same model without."""
