"""Jobs that start children, replace themselves or turn into daemons. They need no torch. Usage: family.py ROLE."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import marey


def train(name, count, seconds=0.01):
    for _ in range(count):
        with marey.span(name):
            time.sleep(seconds)
        marey.step()


def as_role(role):
    return [sys.executable, __file__, role]


def probe():
    train("probe", 5, 0.001)


def job():
    train("job", 21)


def child_in_the_middle():
    train("job", 11)
    subprocess.run(as_role("probe"), check=True)
    train("job", 10)


def child_at_the_start():
    subprocess.run(as_role("probe"), check=True)
    job()


def child_at_the_end():
    job()
    subprocess.run(as_role("probe"), check=True)


def child_left_behind():
    job()
    subprocess.Popen(as_role("orphan"))


def orphan():
    while os.path.exists(f"/proc/{os.environ['MAREY_LINEAGE'].split()[-2].partition(':')[0]}/exe"):
        time.sleep(0.01)
    probe()


def forked_child():
    job()
    child = multiprocessing.get_context("fork").Process(target=probe)
    child.start()
    child.join()


def launcher():
    train("probe", 3, 0.001)
    subprocess.run(as_role("job"), check=True)


def replaces_itself():
    train("job", 11)
    os.execvp(sys.executable, as_role("second_half"))


def replaces_itself_with_its_own_environment():
    environment = dict(os.environ)
    train("job", 11)
    os.execve(sys.executable, as_role("second_half"), environment)


def second_half():
    train("job", 11)


def fails_to_replace_itself():
    train("job", 11)
    try:
        os.execv("/", ["a folder"])
    except PermissionError:
        train("job", 10)


def does_its_steps_again():
    for number in range(30):
        marey.step(number)
    os.execv(sys.executable, as_role("numbered"))


def numbered():
    for number in range(21):
        marey.step(number)
        with marey.span("job"):
            time.sleep(0.001)


def thread_in_forked_child():
    def outlive():
        threading.main_thread().join()
        train("job", 11)

    def main():
        train("job", 10)
        threading.Thread(target=outlive).start()

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    child.join()


def daemon():
    train("before", 31)
    if os.fork():
        os._exit(0)
    os.setsid()
    if os.fork():
        os._exit(0)
    os.closerange(3, 256)
    job()


globals()[sys.argv[1]]()
