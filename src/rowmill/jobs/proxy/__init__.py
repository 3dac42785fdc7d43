"""--proxy: a cheap model answers the rows on which a random sample shows it can be trusted."""
