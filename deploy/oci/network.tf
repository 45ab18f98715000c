locals {
  addresses = "10.64.0.0/16"
}

resource "oci_core_vcn" "machines" {
  compartment_id = local.compartment
  display_name   = local.name
  cidr_blocks    = [local.addresses]
  dns_label      = "spot"
  freeform_tags  = local.tags
}

resource "oci_core_internet_gateway" "out" {
  compartment_id = local.compartment
  vcn_id         = oci_core_vcn.machines.id
  display_name   = local.name
}

resource "oci_core_route_table" "out" {
  compartment_id = local.compartment
  vcn_id         = oci_core_vcn.machines.id
  display_name   = local.name

  route_rules {
    destination       = "0.0.0.0/0"
    network_entity_id = oci_core_internet_gateway.out.id
  }
}

# It replaces the network's default list, which lets SSH in from everywhere.
resource "oci_core_security_list" "between_nodes" {
  compartment_id = local.compartment
  vcn_id         = oci_core_vcn.machines.id
  display_name   = local.name

  egress_security_rules {
    protocol    = "all"
    destination = "0.0.0.0/0"
  }

  ingress_security_rules {
    protocol = "all"
    source   = local.addresses
  }

  # "Fragmentation needed". Machines send packets of 9,000 bytes, and without it uploads can hang.
  ingress_security_rules {
    protocol = "1"
    source   = "0.0.0.0/0"

    icmp_options {
      type = 3
      code = 4
    }
  }
}

resource "oci_core_subnet" "machines" {
  compartment_id    = local.compartment
  vcn_id            = oci_core_vcn.machines.id
  display_name      = local.name
  cidr_block        = local.addresses
  dns_label         = "machines"
  route_table_id    = oci_core_route_table.out.id
  security_list_ids = [oci_core_security_list.between_nodes.id]
  freeform_tags     = local.tags
}
