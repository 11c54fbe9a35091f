"""HTCondor's library reads dunlin's user log, and is the oracle for macros and expressions."""

import json
import os
import random
import subprocess

os.environ["CONDOR_CONFIG"] = "/dev/null"
import classad2
import htcondor2
from checks import until


def run(*words, text=None):
    return subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout


def story(proc):
    return [event for event in htcondor2.JobEventLog("log").events(stop_after=0) if event.proc == proc]


def check_log():
    text = """executable = /bin/sh
        arguments = "-c '$(code)'"
        log = log
        queue code from (
            exit 3
            kill -9 0
            sleep 1000
        )"""
    run("condor_submit", text=text)
    for count, command in [(2, "condor_hold"), (3, "condor_release"), (5, "condor_rm")]:
        until(lambda count=count: len(story(2)) == count)
        run(command, "1.2")
    run("condor_wait", "log")
    assert [[int(event.type) for event in story(proc)] for proc in range(3)] == [
        [0, 1, 5],
        [0, 1, 5],
        [0, 1, 12, 13, 1, 9],
    ]
    assert (story(0)[2]["TerminatedNormally"], story(0)[2]["ReturnValue"]) == (True, 3)
    assert (story(1)[2]["TerminatedNormally"], story(1)[2]["TerminatedBySignal"]) == (False, 9)
    assert (story(2)[1]["ExecuteHost"], story(2)[2]["HoldReasonCode"]) == ("<n1:0>", 1)


MACROS = """$(a)$(A)|$(lacking)|$(lacking:other)|$(a:other)|$(n$(one))|$(grown)|$(late)|$ENV(HOME)|$ENV(LACKING:x)|$(DOLLAR)(a)
    $F(quoted)|$Fn(path)|$Fx(path)|$Fp(path)|$Fd(path)|$Fnx(path)|$Fdb(path)|$Fxb(path)|$Fqn(path)|$Fqan(path)|$Fddnx(path)
    $BASENAME(path)|$DIRNAME(path)|$INT(sum)|$INT(sum,%04d)|$INT(sum,%x)|$REAL(sum,%.2f)|$REAL(half)|$INT(half)
    $CHOICE(one,x,y,z)|$CHOICE(one,list)|$SUBSTR(path,2)|$SUBSTR(path,-6,3)|$SUBSTR(path,1,-4)|$EVAL(sum)|$STRING(quoted)
    $(MY.Own)|cost $5|$notafunction(a)|$(joined)"""
DEFINITIONS = """a = x\none = 1\nn1 = nested\ngrown = a\ngrown = $(grown) b\nlate = $(after)\nafter = y\nquoted = "q r"
    path = /top/dir/file.tar.gz\nsum = $(one) + 2 * 8\nhalf = 5 / 2.0\nlist = p, q, r\n+Own = 7\njoined = one \\\n two\n"""


def check_macros():
    for macro in [macro.strip() for macro in MACROS.replace("\n", "|").split("|")]:
        text = f"{DEFINITIONS}executable = /bin/true\nhold = true\noutput = /<{macro}>\n"
        job = run("condor_submit", "-terse", text=text.replace("output = /<", "batch_name = <") + "queue").split()[0]
        own, theirs = run("condor_q", job, "-af", "JobBatchName"), htcondor2.Submit(text).expand("output")
        assert own.strip() == theirs[1:].replace("$(DOLLAR)", "$"), (macro, own, theirs)


ATOMS = ["0", "1", "7", "-3", "2.5", "true", "false", "undefined", "error", '"a"', '"A"', '"12"', "Lacking"]
OPERATORS = ["+", "-", "*", "/", "%", "<", "<=", "==", "!=", ">", "=?=", "=!=", "&&", "||", "?:"]
CALLS = """floor(X) ceiling(X) round(X) int(X) real(X) isUndefined(X) isError(X) isString(X) ifThenElse(X,X,X) !X -X (X?X:X)
    max({1,2.5,7}) min({3,1}) size("abc") toUpper("aB") strcat("a",1) substr("abcdef",-4,2) member(7,{1,7}) {4,5}[1]
    quantize(7,4) quantize(3,{1,2,8}) pow(2,7) regexp("^a.c$","abc") stringListMember("b","a,b") (7&3|8^1) (1<<3)"""


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(ATOMS)
    if rng.random() < 0.35:
        first, *rest = rng.choice(CALLS.split()).split("X")
        return first + "".join(f"({expression(rng, depth - 1)}){piece}" for piece in rest)
    left, operator, right = expression(rng, depth - 1), rng.choice(OPERATORS), expression(rng, depth - 1)
    text = f"{left} {operator} ({right})" if operator == "?:" else f"{left} {operator} {right}"
    return f"({text})" if rng.random() < 0.6 else text


def check_expressions():
    rng = random.Random(1)
    texts = [f"({expression(rng, rng.randint(1, 3))})" for _ in range(3000)]
    wrong = []
    for text, own in zip(texts, run("condor_history", "1.0", "-af:nV", *texts).splitlines(), strict=True):
        value = classad2.ExprTree(text).eval()
        theirs = value.name.lower() if isinstance(value, classad2.Value) else json.dumps(value)
        if own != theirs and not (isinstance(value, float) and "." in own and float(own) == value):
            wrong.append((text, own, theirs))
    assert not wrong, (len(wrong), sorted(wrong, key=lambda case: len(case[0]))[:40])


check_log()
check_macros()
check_expressions()
run("condor_rm", "-all")
