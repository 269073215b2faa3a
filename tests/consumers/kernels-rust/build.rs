fn main() {
    curail_build::Build::new().file("src/kernels.cu").compile("kernels");
}
