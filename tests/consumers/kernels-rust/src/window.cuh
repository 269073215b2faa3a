struct Window {
    unsigned first, count;
};
