# The first process of a one-node cluster; see kubernetes_cluster.py, which makes its namespaces
# and writes the files named here. When this ends, so does all that it started, with its mounts.
set -euo pipefail
[ $$ = 1 ] || { echo "this must be the first process of new namespaces" >&2; exit 1; }
address=$1 service_address=$2
shift 2

hostname node
mount --make-rshared /
for folder in /run /var/lib /var/log /sys/fs/cgroup; do mount -t tmpfs tmpfs $folder; done
# Mounted anew, each hierarchy has our own cgroup for its root.
for options; do
  folder=/sys/fs/cgroup/${options#none,name=}
  mkdir "$folder"
  mount -t cgroup -o "$options" cgroup "$folder"
done
# The kubelet sets these, and they belong to the whole host. It gets plain files instead.
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
  kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  [ -e /proc/sys/$setting ] || continue
  cat /proc/sys/$setting >"/run/${setting//\//.}"
  mount --bind "/run/${setting//\//.}" /proc/sys/$setting
done

start() { "$@" >"$1.log" 2>&1 & }

start containerd --config containerd.toml
start etcd --data-dir /var/lib/etcd --unsafe-no-fsync --log-level warn
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$PWD/certs" \
  --advertise-address "$address" --secure-port 443 --service-cluster-ip-range "$service_address/24" \
  --token-auth-file tokens.csv --authorization-mode RBAC --enable-priority-and-fairness=false \
  --enable-admission-plugins OwnerReferencesPermissionEnforcement \
  --service-account-issuer https://kubernetes.default.svc \
  --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
  --kubelet-preferred-address-types InternalIP
until [ -e api-is-ready ]; do sleep 0.2; done

start kube-scheduler --kubeconfig admin.conf --leader-elect=false --secure-port 0
controllers=garbagecollector,serviceaccount,root-ca-cert-publisher,resourcequota,nodelifecycle
start kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0 \
  --controllers $controllers,persistentvolume-binder,deployment,replicaset \
  --root-ca-file certs/apiserver.crt --node-monitor-grace-period 10m \
  --flex-volume-plugin-dir /run/volume-plugins
start kubelet --kubeconfig admin.conf --config kubelet.json --node-ip "$address" \
  --node-labels example.com/pool=spot
wait -n
