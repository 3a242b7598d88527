"""How ranks find each other and agree, before there is any faster way to talk."""
