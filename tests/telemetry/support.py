from prometheus_client.parser import text_string_to_metric_families

from oarlock.store.reports import rollups
from oarlock.telemetry.prometheus import Exporter


def parse(text):
    """Samples by name and label values, such as ("oarlock_jobs", "default", "ready")."""
    return {
        (sample.name, *sorted_labels(sample.labels)): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def sorted_labels(labels):
    return [labels[name] for name in sorted(labels, key=lambda name: name != "queue")]


def scrape(app):
    return parse(Exporter(app._database).render().decode())


def outcomes(app, tenant=None):
    """The day's outcomes that are not zero, by queue."""
    return {
        queue: {name: count for name in rollups.OUTCOMES if (count := getattr(figures, name))}
        for queue, figures in app._database.run(rollups.by_queue("day", tenant)).items()
    }
