# The bash kernel. Each request is a command line that ends in a NUL. Its names are odd, as the user's code shares them.
__channel=$1 __count=0
set --
shopt -s expand_aliases

__say() { printf '{"type":"%s"%s}\n' "$1" "${2-}" >&"$__channel"; }

# Under extdebug, a DEBUG trap with status 2 makes the function or sourced file return. It does so until none is left.
__unwind() { if ((${#BASH_SOURCE[@]} > 2)); then return 2; fi; }
trap 'if [ "${__running-}" ]; then __running=interrupted; shopt -s extdebug; trap __unwind DEBUG; fi' INT

__say ready
while IFS= read -r -d '' -u "$__channel" __request; do
    __say number_of_executions ",\"execution_count\":$((++__count))"
    __running=yes
    eval "$__request"
    __status=$? __was=$__running __running=
    if [ "$__was" = interrupted ]; then
        trap - DEBUG
        shopt -u extdebug
    fi
    if [ "$__status" != 0 ]; then __say error ",\"name\":\"ExitStatus\",\"value\":\"$__status\",\"traceback\":\"\""; fi
    __say done
done
