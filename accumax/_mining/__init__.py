"""Hard examples: selectors, the pool, triplets and negatives."""
