import os

from django.db import migrations

from oarlock.contrib.django import app


def backfill(apps, editor):
    if outcome := os.environ.get("SITE_BACKFILL"):
        app.enqueue("lab.tasks.write", {"text": "backfilled"})
        if outcome == "fails":
            raise RuntimeError("the backfill fails")


class Migration(migrations.Migration):
    dependencies = (("lab", "0001_initial"), ("oarlock", "0001_initial"))
    operations = (migrations.RunPython(backfill, migrations.RunPython.noop),)
