"""`oarlock demo`: sample applications that show crash recovery and the dashboard."""
