variable "tenancy" {
  description = "The tenancy's OCID."
  type        = string

  validation {
    condition     = startswith(var.tenancy, "ocid1.tenancy.")
    error_message = "Give the OCID that stands after tenancy= in ~/.oci/config."
  }
}

variable "name" {
  description = "The deployment's name. It must equal `name` in the daemon's configuration."
  type        = string
  default     = "default"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{0,39}$", var.name))
    error_message = "Use up to 40 lower-case letters, digits and hyphens, starting with a letter."
  }
}

variable "region" {
  description = "The region to launch in. Apply the template once for each, in a workspace of its own."
  type        = string
}

variable "home_region" {
  description = "The tenancy's home region, the only one that accepts identities. By default `region`."
  type        = string
  default     = null
}

variable "first_region" {
  description = "Whether to make what all regions share: the compartment, the groups, the policy and the bucket."
  type        = bool
  default     = true
}
