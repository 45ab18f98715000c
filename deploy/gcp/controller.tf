# The daemon's own machine, if `controller` is set. See docs/deployment.md.

# Not the jobs' bucket, which any job can read and write. It is there with or without the
# machine, so that removing the machine never removes secrets_key.
resource "google_storage_bucket" "controller" {
  name                        = "${var.project}-${local.name}-controller"
  location                    = upper(var.regions[0])
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
  depends_on                  = [google_project_service.api]

  versioning {
    enabled = true
  }
}

# The whole policy, because a new bucket's own lets in the project's viewers and editors.
resource "google_storage_bucket_iam_policy" "controller" {
  bucket = google_storage_bucket.controller.name
  policy_data = jsonencode({
    bindings = [
      { role = "roles/storage.admin", members = ["projectOwner:${var.project}"] },
      { role = "roles/storage.objectUser", members = [local.members.controller] },
    ]
  })
}

resource "google_project_service" "tunnel" {
  for_each           = toset(var.controller ? ["iap", "oslogin"] : [])
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

resource "google_compute_firewall" "tunnel" {
  count                   = var.controller ? 1 : 0
  name                    = "${local.name}-tunnel"
  network                 = google_compute_network.workers.id
  direction               = "INGRESS"
  source_ranges           = ["35.235.240.0/20"] # Identity-Aware Proxy
  target_service_accounts = [google_service_account.controller.email]

  allow {
    protocol = "tcp"
    ports    = ["22"]
  }
}

# To all, because users come by it too, and so do machines of other clouds.
resource "google_compute_firewall" "gateway" {
  count                   = var.controller && var.gateway ? 1 : 0
  name                    = "${local.name}-gateway"
  network                 = google_compute_network.workers.id
  direction               = "INGRESS"
  source_ranges           = ["0.0.0.0/0"]
  target_service_accounts = [google_service_account.controller.email]

  allow {
    protocol = "tcp"
    ports    = ["8471"]
  }
}

resource "google_compute_address" "gateway" {
  count      = var.controller && var.gateway ? 1 : 0
  name       = "${local.name}-gateway"
  region     = var.regions[0]
  depends_on = [google_project_service.api]
}

data "google_compute_zones" "controller" {
  count      = var.controller ? 1 : 0
  region     = var.regions[0]
  depends_on = [google_project_service.api]
}

resource "google_compute_instance" "controller" {
  count                     = var.controller ? 1 : 0
  name                      = "${local.name}-controller"
  zone                      = data.google_compute_zones.controller[0].names[0]
  machine_type              = var.controller_machine_type
  allow_stopping_for_update = true
  depends_on                = [google_storage_bucket_iam_policy.controller]

  boot_disk {
    initialize_params {
      image = "ubuntu-os-cloud/ubuntu-2404-lts-amd64"
      size  = 50
      type  = "pd-balanced"
    }
  }

  network_interface {
    subnetwork = google_compute_subnetwork.workers[var.regions[0]].id
    # For packages and alerts. The firewall lets nothing in by it, but to the gateway.
    access_config {
      nat_ip = one(google_compute_address.gateway[*].address)
    }
  }

  service_account {
    email  = google_service_account.controller.email
    scopes = ["cloud-platform"]
  }

  shielded_instance_config {
    enable_secure_boot = true
  }

  metadata = {
    enable-oslogin = "TRUE"
  }

  # Unlike a key under `metadata`, a change to this replaces the machine, and so takes effect.
  metadata_startup_script = trimprefix(templatefile("${path.module}/../controller/boot.sh", {
    bucket      = "gs://${google_storage_bucket.controller.name}"
    environment = ""
    config      = join("", [local.config], [for each in google_compute_address.gateway : yamlencode({ gateway = { address = "${each.address}:8471" } })])
  }), "#cloud-boothook\n")

  lifecycle {
    ignore_changes = [zone] # a region can gain one
  }
}

output "controller_bucket" {
  description = "Where the controller's machine finds its release and settings, and keeps its secrets."
  value       = "gs://${google_storage_bucket.controller.name}"
}
