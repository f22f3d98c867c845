"""Finding, decoding, caching and augmenting images; reading and writing tables."""
