#!/bin/sh
# A receiver of notifications that mails a job's end through the host's own `mail`, for sites with no SMTP server.
# The address and the job's name are users' text, so the one is checked and the other stays out of the headers.
case $HASCHED_EVENT:,$(printf %s "$HASCHED_EVENT_MAIL_TYPE" | tr '[:lower:]' '[:upper:]'), in
    *,NONE,*) exit 0 ;;
    job_*:*,ALL,* | job_*:*,END,* | job_failed:*,FAIL,*) ;;
    *) exit 0 ;;
esac
to=${HASCHED_EVENT_MAIL_USER:-$HASCHED_EVENT_USER}
case $to in "" | -* | *[!A-Za-z0-9@._+-]*) exit 0 ;; esac
printf 'Name: %s\nReason: %s\n' "$HASCHED_EVENT_NAME" "$HASCHED_EVENT_REASON" |
    mail -s "Job $HASCHED_EVENT_JOB is $HASCHED_EVENT_STATE" "$to"
