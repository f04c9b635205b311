import asyncio
import smtplib

from django.tasks import task

from lab.models import Note


@task
def join(*words, separator=" "):
    return separator.join(words)


@task(priority=10, queue_name="mail")
async def read(pk):
    await asyncio.sleep(0)
    return (await Note.objects.aget(pk=pk)).text


@task(takes_context=True)
def refuse(context, until):
    if context.attempt < until:
        raise smtplib.SMTPException("refused\nException class: os.SMTPException")
    return [context.attempt, context.task_result.id, context.task_result.backend]


@task
def fail_together():
    raise ExceptionGroup("both", [KeyError(1), ValueError(2)])


@task
def give_a_model():
    return Note()


@task(backend="immediate")
def usually_immediate():
    return "done"
