"""`doctor`: what is wrong with this host or its cluster, and what to do."""

from hasched.cli.output import print_json
from hasched.cli.parsing import Parser, absolute_path
from hasched.deploy.doctor.survey import Survey
from hasched.model.text import printable
from hasched.node.settings import default_folder

_ORDER = ("ok", "warning", "failed")


def main(argv: list[str]) -> int:
    usual = default_folder("worker").parent
    parser = Parser(
        "doctor",
        "Check this host, its nodes and its cluster, and say what to do. Changes nothing; exits 1 if a check fails.",
        "sudo hasched doctor\nhasched doctor --dir /data/hasched/worker",
        json=True,
    )
    parser.add_argument(
        "--dir", type=absolute_path, help=f"a node's folder, or one that holds some; by default {usual}"
    )
    args = parser.parse_args(argv)
    findings = Survey(args.dir or usual, named=bool(args.dir)).run()
    findings.sort(key=lambda each: (_ORDER.index(each.result), each.topic))
    if args.json:
        print_json({"findings": [each._asdict() for each in findings]})
    for each in () if args.json else findings:
        print(f"{each.result:<8} {each.topic:<9} {printable(each.text)}")
        if each.fix:
            print(f"{'':<18} -> {printable(each.fix)}")
    return int(any(each.result == "failed" for each in findings))
