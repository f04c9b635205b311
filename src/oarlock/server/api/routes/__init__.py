"""The routes, and the bodies they take and give: one module for each part of the protocol."""
