rule: traversal
