resource "oci_identity_group" "users" {
  for_each = {
    for role, purpose in {
      daemon = "Holds the user whose API key the daemon signs with"
      bucket = "Holds the user whose secret key the daemon and the machines use for the bucket"
    } : role => purpose if var.first_region
  }
  provider       = oci.home
  compartment_id = var.tenancy
  name           = "${local.name}-${each.key}"
  description    = each.value
}

resource "oci_identity_dynamic_group" "machines" {
  count          = var.first_region ? 1 : 0
  provider       = oci.home
  compartment_id = var.tenancy
  name           = "${local.name}-machines"
  description    = "The deployment's machines, which terminate themselves"
  matching_rule  = "ALL {instance.compartment.id = '${local.compartment}'}"
}

locals {
  daemon   = "Allow group ${local.name}-daemon to"
  bucket   = "Allow group ${local.name}-bucket to"
  machines = "Allow dynamic-group ${local.name}-machines to"
  here     = "in compartment id ${local.compartment}"

  # A machine must not read instances: their boot data holds other jobs' keys.
  only_terminating = "where request.operation = 'TerminateInstance'"
  only_ours        = "where target.bucket.name = '${local.name}'"
}

resource "oci_identity_policy" "rights" {
  count          = var.first_region ? 1 : 0
  provider       = oci.home
  compartment_id = var.tenancy
  name           = local.name
  description    = "What the daemon, the machines and Oracle's services may do for this deployment"

  statements = [
    "${local.daemon} inspect compartments in tenancy",
    "${local.daemon} read resource-availability in tenancy",
    "${local.daemon} read app-catalog-listing in tenancy",
    "${local.daemon} manage instance-family ${local.here}",
    "${local.daemon} manage volumes ${local.here}",
    "${local.daemon} use virtual-network-family ${local.here}",
    "${local.daemon} read work-requests ${local.here}",
    "${local.daemon} read cloudevents-rules ${local.here}",
    "${local.daemon} read streams ${local.here}",
    "${local.daemon} use stream-pull ${local.here}",

    "${local.machines} manage instance-family ${local.here} ${local.only_terminating}",
    "${local.machines} manage volumes ${local.here} ${local.only_terminating}",
    "${local.machines} use virtual-network-family ${local.here} ${local.only_terminating}",

    "${local.bucket} read buckets ${local.here} ${local.only_ours}",
    "${local.bucket} manage objects ${local.here} ${local.only_ours}",

    "Allow service cloudEvents to read streams ${local.here}",
    "Allow service cloudEvents to use stream-push ${local.here}",
    "Allow service objectstorage-${var.region} to manage object-family ${local.here}",
  ]

  depends_on = [oci_identity_group.users, oci_identity_dynamic_group.machines]
}
