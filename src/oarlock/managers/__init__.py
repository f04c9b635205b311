"""The groups of calls that hang off an App, such as `app.jobs`."""
