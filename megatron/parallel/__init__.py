"""Process groups, collectives and tensor-parallel layers."""
