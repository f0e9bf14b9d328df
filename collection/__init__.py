"""A lab's own images: one table that keeps changing, its review and its model. No tasks."""
