"""The protocols on pretend ranks, with a seeded scheduler and a fake clock."""
