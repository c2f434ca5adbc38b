"""From pictures to the arrays that a tower sees."""
