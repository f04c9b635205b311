from django.db import migrations

from oarlock.contrib.django.schema import MigrateTo


class Migration(migrations.Migration):  # type: ignore[misc]
    dependencies = [("oarlock", "0001_initial")]  # noqa: RUF012
    operations = [MigrateTo(2)]  # noqa: RUF012
