from django.http import HttpResponse
from django.urls import path

from lab import tasks
from lab.models import Note


def add(request):
    job = tasks.shout.enqueue(Note.objects.create(text="hello").pk)
    if "cancel" in request.GET:
        job.cancel()
    if "fail" in request.GET:
        raise RuntimeError("the view fails")
    return HttpResponse(job.info().state)


urlpatterns = [path("add", add)]
