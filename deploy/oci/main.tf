terraform {
  required_version = ">= 1.6"

  required_providers {
    oci = {
      source  = "oracle/oci"
      version = "~> 8.0"
    }
  }
}

provider "oci" {
  region = var.region
}

provider "oci" {
  alias  = "home"
  region = coalesce(var.home_region, var.region)
}

locals {
  # The daemon finds the compartment and the stream by their names, and the subnet by its tag.
  name = "spot-supervisor-${var.name}"
  tags = { spot-supervisor-deployment = var.name }

  compartment = (
    var.first_region
    ? oci_identity_compartment.machines[0].id
    : data.oci_identity_compartments.earlier[0].compartments[0].id
  )
}

resource "oci_identity_compartment" "machines" {
  count          = var.first_region ? 1 : 0
  provider       = oci.home
  compartment_id = var.tenancy
  name           = local.name
  description    = "The machines, networks and bucket of one spot-supervisor deployment"
}

data "oci_identity_compartments" "earlier" {
  count          = var.first_region ? 0 : 1
  compartment_id = var.tenancy
  name           = local.name
  state          = "ACTIVE"

  lifecycle {
    postcondition {
      condition     = length(self.compartments) == 1
      error_message = "The deployment has no compartment yet. Apply the template with first_region = true first."
    }
  }
}

resource "oci_streaming_stream" "events" {
  compartment_id     = local.compartment
  name               = "spot-supervisor-events"
  partitions         = 1
  retention_in_hours = 24
  freeform_tags      = local.tags
}

resource "oci_events_rule" "preemptions" {
  compartment_id = local.compartment
  display_name   = "${local.name}-preemptions"
  is_enabled     = true
  condition      = jsonencode({ eventType = ["com.oraclecloud.computeapi.instancepreemptionaction"] })
  freeform_tags  = local.tags

  actions {
    actions {
      action_type = "OSS"
      is_enabled  = true
      stream_id   = oci_streaming_stream.events.id
    }
  }
}

data "oci_objectstorage_namespace" "own" {
  compartment_id = var.tenancy
}

resource "oci_objectstorage_bucket" "jobs" {
  count          = var.first_region ? 1 : 0
  compartment_id = local.compartment
  namespace      = data.oci_objectstorage_namespace.own.namespace
  name           = local.name
  access_type    = "NoPublicAccess"
  freeform_tags  = local.tags
}

# A machine that is taken in the middle of an upload leaves its parts behind.
resource "oci_objectstorage_object_lifecycle_policy" "uploads" {
  count     = var.first_region ? 1 : 0
  namespace = data.oci_objectstorage_namespace.own.namespace
  bucket    = oci_objectstorage_bucket.jobs[0].name

  rules {
    name        = "abort-unfinished-uploads"
    target      = "multipart-uploads"
    action      = "ABORT"
    is_enabled  = true
    time_amount = 1
    time_unit   = "DAYS"
  }

  depends_on = [oci_identity_policy.rights]
}

locals {
  # A key is made in the console, so that none is written to the template's state.
  bucket_key = {
    access_key_id     = "$${OCI_BUCKET_KEY_ID}"
    secret_access_key = "$${OCI_BUCKET_SECRET}"
  }
  config = yamlencode({
    name   = var.name
    bucket = "s3://${local.name}"
    bucket_options = merge(local.bucket_key, {
      region   = var.region
      endpoint = "https://${data.oci_objectstorage_namespace.own.namespace}.compat.objectstorage.${var.region}.oraclecloud.com"
    })
    worker_bucket_options = { oci = local.bucket_key }
    providers             = { oci = { regions = [var.region] } }
  })
}

output "config" {
  description = "The daemon's config.yaml. Add each further region to providers.oci.regions."
  value       = var.first_region ? local.config : null
}
