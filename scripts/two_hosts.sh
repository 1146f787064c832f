#!/usr/bin/env bash
# Runs a tp-layers command on two "hosts": network namespaces joined by a link of the given rate,
# each with its own /dev/shm and half of the cores. Needs root, iproute2 and util-linux.
#
#     scripts/two_hosts.sh 1gbit bench ops --shapes 4096x1024x1024
#     scripts/two_hosts.sh 10gbit train gpt-tiny --tp 2 --out runs/two-hosts
#     scripts/two_hosts.sh none bench link --interface wire --model llama
set -euo pipefail
rate=${1:?usage: two_hosts.sh RATE COMMAND [ARGUMENTS]}
shift
python=${PYTHON:-python3}
# Both hosts see the machine's own /dev/shm here, for `bench link`'s limit.
TWO_HOSTS_COMMON_SHM=$(mktemp -d -t "tp-layers-$$-XXXXXXXX")
export TWO_HOSTS_COMMON_SHM
name=$(basename "$TWO_HOSTS_COMMON_SHM")
hosts=("$name-a" "$name-b")
launchers=()

clean_up() {
    for host in "${hosts[@]}"; do
        ip netns pids "$host" 2>/dev/null | xargs -r kill -9 2>/dev/null || true
        ip netns delete "$host" 2>/dev/null || true
    done
    rmdir "$TWO_HOSTS_COMMON_SHM"
}
trap clean_up EXIT
trap 'exit 130' INT TERM

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}"
for rank in 0 1; do
    host=${hosts[$rank]}
    ip -n "$host" address add "10.77.0.$((rank + 1))/24" dev wire
    ip -n "$host" link set lo up
    ip -n "$host" link set wire up
    [ "$rate" = none ] || tc -n "$host" qdisc add dev wire root tbf rate "$rate" burst 128kb latency 100ms
done

threads=$(($(nproc) / 2))
# `ip netns exec` has a mount namespace of its own, so these mounts are one host's alone.
mounts='mount --bind /dev/shm "$TWO_HOSTS_COMMON_SHM" && mount -t tmpfs tmpfs /dev/shm'
for rank in 0 1; do
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((threads > 0 ? threads : 1))} \
        ip netns exec "${hosts[$rank]}" sh -c "$mounts"' && exec "$@"' sh \
        "$python" -m torch.distributed.run --nnodes 2 --node-rank "$rank" --nproc-per-node 1 \
        --master-addr 10.77.0.1 --local-addr "10.77.0.$((rank + 1))" -m tp_layers "$@" &
    launchers+=($!)
done
for _ in "${launchers[@]}"; do wait -n; done
