#!/usr/bin/env bash
# Runs an MPI program as several nodes of this machine, joined by a network of limited speed.
#
#   launch/slow_link.sh 1gbit 2,2 allreduce bench --device cpu -b 1M -e 16M --vs mpi
#
# That is two nodes of two ranks, each with a link of 1 Gbit/s each way. A node is a set of Linux
# namespaces, which MPI takes for a host. They need no root, touch no network of the machine, and
# vanish with their processes. MPIEXEC names the launcher, which is MPICH's or Open MPI's.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1-} != --inside ]]; then
  if [[ $# -lt 3 || ! $2 =~ ^[1-9][0-9]*(,[1-9][0-9]*)*$ ]]; then
    echo "usage: $0 RATE RANKS_OF_NODE0,RANKS_OF_NODE1,... PROGRAM [ARGS]" >&2
    exit 2
  fi
  exec unshare --map-root-user --net --uts --mount bash "$0" --inside "$@"
fi
rate=$2
IFS=, read -ra counts <<<"$3"
shift 3

# The launcher stays here, on the switch.
mount -t tmpfs run /run
hostname switch
ip netns attach switch $$
ip link set lo up
ip link add switch up type bridge
ip address add 10.0.0.254/24 dev switch
printf '127.0.0.1 localhost\n10.0.0.254 switch\n' >/run/hosts
mount --bind /run/hosts /etc/hosts

hosts='' ranks=0
for index in "${!counts[@]}"; do
  node=node$index address=10.0.0.$((index + 1))
  ip netns add "$node"
  ip link add "$node" up master switch type veth peer name eth0 netns "$node"
  ip -n "$node" address add "$address/24" dev eth0
  ip -n "$node" link set eth0 up
  ip -n "$node" link set lo up
  tc -n "$node" qdisc add dev eth0 root tbf rate "$rate" burst 128kb limit 16mb
  tc qdisc add dev "$node" root tbf rate "$rate" burst 128kb limit 16mb
  echo "$address $node" >>/run/hosts
  hosts+=${hosts:+,}$node:${counts[index]}
  ranks=$((ranks + counts[index]))
done

# The launcher's way into a node, in place of ssh.
cat >/run/enter <<'END'
#!/bin/sh
node=$1
shift
exec ip netns exec "$node" unshare --uts --ipc \
  sh -c "hostname $node && mount -t tmpfs shm /dev/shm && $*"
END
chmod +x /run/enter

# Between nodes every library must take the link, although the machine has quicker ways.
export UCX_TLS=tcp,self UCX_NET_DEVICES=eth0 FI_PROVIDER=tcp FI_TCP_IFACE=eth0
export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0 NCCL_IB_DISABLE=1

mpiexec=${MPIEXEC:-mpiexec}
if [[ $("$mpiexec" --version) == *HYDRA* ]]; then
  exec "$mpiexec" -launcher rsh -launcher-exec /run/enter -hosts "$hosts" -n $ranks "$@"
fi
if ((ranks > $(getconf _NPROCESSORS_ONLN))); then # Open MPI cannot see that nodes share cores.
  export OMPI_MCA_mpi_yield_when_idle=1
fi
exec "$mpiexec" --allow-run-as-root --bind-to none --host "$hosts" -n $ranks \
  --mca plm_rsh_agent /run/enter --mca plm_rsh_no_tree_spawn 1 --mca orte_tmpdir_base /run \
  --mca pml ob1 --mca btl self,vader,tcp "$@"
